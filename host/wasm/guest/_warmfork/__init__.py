"""The Python that runs inside the component. It is trusted no more than a snippet is."""
