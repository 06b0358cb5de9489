"""An OpenAI-compatible HTTP server around one worker that owns the model."""
