"""The step loop that the library, the commands and the server all drive."""
