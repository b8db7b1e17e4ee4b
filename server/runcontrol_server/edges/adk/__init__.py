"""The REST API of ADK's `api_server`, for ADK agents. Nothing here imports ADK."""
