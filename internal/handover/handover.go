// Package handover passes copies of file descriptors between the processes of one user. It uses
// sockets with abstract names, which go with their process and leave no file behind. Anyone can
// connect to such a name, or take one that is free, so each side checks the other's user.
package handover

import (
	"errors"
	"os"
)

// ErrNoAnswer means that the server has gone, or is stopped or slow.
var ErrNoAnswer = errors.New("no answer")

// Close closes files.
func Close(files []*os.File) (err error) {
	for _, f := range files {
		err = errors.Join(err, f.Close())
	}
	return err
}
