"""What users call: thin methods and functions over the rooms below."""
