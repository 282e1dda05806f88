"""Models that are built without memory, and get their values once each rank knows its share."""
