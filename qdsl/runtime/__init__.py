"""From a program to its results: `compile` builds it, `gpu` and `simulator` run it, and `aot` exports it."""
