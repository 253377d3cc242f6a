"""The command-line interface: one module per subcommand, which imports what it needs only when it runs."""
