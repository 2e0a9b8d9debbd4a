"""The model families, each written once for both backends, and the recipes that train them."""
