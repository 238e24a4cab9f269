"""Target labels: selecting the images to label, and reading the labels that come back."""
