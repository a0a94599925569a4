"""Logged data on its way into the buffer.

``fields``       checks the arrays of a log
``transitions``  stores them
``datasets``     reads Minari's
``logs``         makes steps of a table that has a row for each sample
``tables``       that table, from a data frame or a file
``delimited``    the cells of a CSV file
``notation``     the numbers in those cells
"""
