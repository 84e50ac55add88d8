"""What surrounds the routes: API keys and CORS, limits on uploads, the metrics and the log."""
