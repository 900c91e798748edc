"""Run any `Task`: assemble its parts, step, save and finish."""
