"""Who is calling: the kinds of credential, TLS, and the `authenticator` that every call passes."""
