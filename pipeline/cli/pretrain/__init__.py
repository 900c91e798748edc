"""The subcommands of `pretrain`. Each has `main(arguments)`, and imports torch only after parsing."""
