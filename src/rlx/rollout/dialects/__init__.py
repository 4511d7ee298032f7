"""The APIs that the endpoint speaks. Each reads its requests into a `ChatRequest`, and writes out a `ChatResponse`."""
