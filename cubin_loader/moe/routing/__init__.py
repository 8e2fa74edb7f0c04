"""The routing rule, and the launches that apply it."""
