// Package loops has only tests. They measure, in simulated time, how busy the link stays in loops over
// more than fits a device. With -v they print each figure.
package loops
