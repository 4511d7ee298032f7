"""An environment plays one episode through a Chat, and returns its reward."""
