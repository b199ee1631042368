"""The subcommands, which `cli.main` registers by name."""
