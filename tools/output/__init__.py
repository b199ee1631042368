"""Output formats that the commands share: terminal, HTML, charts and annotated frames."""
