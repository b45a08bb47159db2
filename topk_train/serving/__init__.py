"""The saved model, its FAISS index, `Predictor` and the HTTP server."""
