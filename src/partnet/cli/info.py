from partnet.cli import options


def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show a model's classes, backbones, held-out scores and settings."""
    import json

    from partnet.inference.description import describe_model, summarize_model
    from partnet.loading import read_stored_model
    from partnet.progress import print_text

    description = describe_model(read_stored_model(model))
    print_text(json.dumps(description) if as_json else summarize_model(description))
