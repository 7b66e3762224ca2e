"""Finding and starting servers, the links to them, the window of requests, and slots."""
