# UNTIL lead: benchmarks/test_start_up.py calls recipe.data.kept_split.file_report()
from polytrain.families.splits.recipe_files import usage_report as report  # noqa: F401
