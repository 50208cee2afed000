"""The experiments of Oh, Lim and Kim (2024). docs/paper.md has the commands and results."""
