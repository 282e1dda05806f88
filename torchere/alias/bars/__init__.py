"""Progress bars with the attributes and overridable methods of Lightning's. The default bar stays torchere's own."""
