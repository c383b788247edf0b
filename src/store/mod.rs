//! Everything that waltee keeps on disk.
