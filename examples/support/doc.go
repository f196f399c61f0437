// Package support holds the packages that the examples share. They are not internal, so that
// an example still builds after its folder is copied into another module.
//
// They are no part of the stable API, and any release may change them. A program that relies
// on one should copy it too.
package support
