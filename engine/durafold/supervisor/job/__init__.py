"""Jobs: processes and file operations that a control plane asks for."""
