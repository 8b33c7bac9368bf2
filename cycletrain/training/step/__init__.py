"""Making one step: plain, compiled or captured."""
