"""The paper's tables and figures. Each arm of a study is a recipe with a few overridden keys."""
