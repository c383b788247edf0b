//! One source: the wiring and supervision of its parts.
