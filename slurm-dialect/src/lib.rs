//! Slurm's notations, read and written without I/O.
