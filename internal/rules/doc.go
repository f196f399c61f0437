// Package rules has only tests. They read the module's source, and hold it to rules that the
// compiler does not know.
package rules
