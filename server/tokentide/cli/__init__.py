"""The `tokentide` command: one module per subcommand, the launcher and the supervisor."""
