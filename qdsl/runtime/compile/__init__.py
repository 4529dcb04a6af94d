"""Just-in-time compilation: finding a compiler, running it, and caching binaries and tunings."""
