output: null # the project's folder; `onward new DIR` sets it
task: images # images is an image classifier; tabular is the smallest project, a regression on a table
