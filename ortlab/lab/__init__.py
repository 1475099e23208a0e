"""The Python side of the JupyterLab extension.

`viewer` is the process behind a file's tab, with `files` and `notebook`. `jupyter_comm` serves
the Ops panel, with `status` and `templates`.
"""
