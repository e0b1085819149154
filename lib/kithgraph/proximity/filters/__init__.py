"""Stage 4: read exclusions, candidate lists and sent rankings."""
