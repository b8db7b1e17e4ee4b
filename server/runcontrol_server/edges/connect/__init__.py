"""Every RPC over HTTP, as JSON or protobuf, by the Connect protocol."""
