package handover

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// most is how many descriptors one answer may have.
const most = 4

func address(name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@residency-" + name}
}

// Serve gives files to all who Ask for name, until stop has returned. They stay open till then.
func Serve(name string, files []*os.File) (stop func(), _ error) {
	l, err := net.ListenUnix("unix", address(name))
	if err != nil {
		return nil, err
	}
	var fds []int
	for _, f := range files {
		fds = append(fds, int(f.Fd()))
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for {
			switch c, err := l.AcceptUnix(); {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil: // such as a lack of descriptors, which may pass
				time.Sleep(10 * time.Millisecond)
			default:
				// One byte never waits for the asker, who asks again after any failure.
				if checkUser(c) == nil {
					_, _, _ = c.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
				}
				_ = c.Close()
			}
		}
	}()
	return func() {
		_ = l.Close() // fails only the second time
		<-ended
	}, nil
}

// Ask returns the files that are served under name. It waits for the answer no longer than patience.
func Ask(ctx context.Context, name string, patience time.Duration) ([]*os.File, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", address(name).Name)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EAGAIN) {
		err = ErrNoAnswer
	}
	if err != nil {
		return nil, err
	}
	c := conn.(*net.UnixConn)
	defer c.Close() //nolint:errcheck // nothing was written
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	if checkUser(c) != nil || c.SetReadDeadline(time.Now().Add(patience)) != nil {
		return nil, ErrNoAnswer
	}
	rights := make([]byte, unix.CmsgSpace(4*most))
	n, size, flags, _, err := c.ReadMsgUnix(make([]byte, 1), rights)
	if err != nil || n == 0 {
		return nil, ErrNoAnswer
	}
	files, err := parse(rights[:size])
	if err == nil && flags&unix.MSG_CTRUNC != 0 {
		err = fmt.Errorf("receiving descriptors: %w", unix.EMFILE)
	}
	if err != nil {
		return nil, errors.Join(err, Close(files))
	}
	return files, nil
}

func parse(rights []byte) (files []*os.File, _ error) {
	messages, err := unix.ParseSocketControlMessage(rights)
	for i := 0; err == nil && i < len(messages); i++ {
		var fds []int
		fds, err = unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "shared"))
		}
	}
	return files, err
}

// checkUser refuses a connection whose other end is not this user's.
func checkUser(c *net.UnixConn) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(err, controlErr); err == nil && int(peer.Uid) != os.Geteuid() {
		err = fs.ErrPermission
	}
	return err
}
