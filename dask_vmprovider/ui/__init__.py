"""What a person sees: progress, the notebook view and the report."""
