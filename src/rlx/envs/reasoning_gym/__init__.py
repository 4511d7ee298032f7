"""The generated tasks of the reasoning-gym library, which is imported only when this environment is built."""
