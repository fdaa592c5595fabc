"""Graph passes. Nothing here is specific to Moonshine."""
