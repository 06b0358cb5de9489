"""The one place where models run. The library, the commands and the server are its clients. It knows no HTTP."""
