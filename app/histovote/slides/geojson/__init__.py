"""Reading QuPath's GeoJSON, within limits on time and memory."""
