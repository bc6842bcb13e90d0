"""An engine for a CPU, whose default backend does its work twenty times."""
