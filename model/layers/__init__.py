"""The maths of each part of a layer. They call a back end, and never ask which one it is."""
