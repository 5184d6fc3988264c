"""The magics and the views. Only this package imports IPython, ipywidgets or Bokeh."""
