"""The subcommands. `cli/main.py` imports a module only when its command is used."""
