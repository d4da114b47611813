//! Several trainer ranks, and supervised processes.
