# Your own tables: CSV, Excel, Parquet, Stata, SPSS or SAS. See docs/tables.md.
name: csv
path: null          # a folder with one table per site, or one table
site_column: null   # split one table by this column...
sites: null         # ...or at random into this many sites
types: null         # overrides inferred types: {age: continuous, pain: [mild, moderate, severe]}
exclude: null       # columns to leave out where no graph picks them, as in discovery

query: null         # the SELECT that gives a DuckDB file's table, or a .sql file that holds it

names: null         # the column names of files that have no header
header_row: null    # the header's row, counted from 1; found if null
sheet: null         # a workbook's sheet, by name or counted from 1; needed if several hold data
separator: null     # found if null
decimal: null       # "." or ","; found if null
date_order: null    # dmy, mdy or ymd, for dates such as 01/04/2020; found if null
encoding: utf-8-sig
value_labels: true  # false takes the codes of a Stata, SPSS or SAS file, and not their labels

missing: null       # more markers of a missing cell, in any column: [-999, unknown]
missing_in: null    # the same for single columns: {chol: [0]}
rename: null        # {name in the file: name in the graph}
recode: null        # {column: {old value: new value}}
blanks: null        # what an empty cell means, where it isn't a missing one: {smoker: 0}
multiply: null      # converts a column's unit, usually under per_site: {months: 30.44}
keep_case: null     # columns whose labels differ by letter case, such as AA, Aa and aa

per_site: null      # {site: {any setting from `names` to `keep_case`}}
