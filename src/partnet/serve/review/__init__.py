"""`partnet review`: labelling images and correcting predictions in a local page."""
