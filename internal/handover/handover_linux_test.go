package handover

import (
	"crypto/rand"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/residency/residency/internal/testdev"
)

func serve(t *testing.T, name string) (*os.File, func()) {
	f := testdev.Must(os.Open(t.TempDir()))(t)
	t.Cleanup(func() { testdev.OK(t, f.Close()) })
	return f, testdev.Must(Serve(name, []*os.File{f, f}))(t)
}

func TestAskGetsCopiesThatNoChildInherits(t *testing.T) {
	name := rand.Text()
	f, stop := serve(t, name)
	got := testdev.Must(Ask(t.Context(), name, time.Minute))(t)
	if len(got) != 2 || !os.SameFile(testdev.Must(f.Stat())(t), testdev.Must(got[1].Stat())(t)) {
		t.Fatalf("got %v", got)
	}
	if testdev.Must(unix.FcntlInt(got[0].Fd(), unix.F_GETFD, 0))(t)&unix.FD_CLOEXEC == 0 {
		t.Error("a child would keep the descriptor")
	}
	testdev.OK(t, Close(got))
	stop()
	_, err := Ask(t.Context(), name, time.Minute)
	testdev.Is(t, "after stop", err, ErrNoAnswer)
}

// asNobody runs f on a thread of another user.
func asNobody(t *testing.T, f func()) {
	refused := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so the thread ends with the goroutine
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 65534, 65534, 65534); errno != 0 {
			refused <- errno
			return
		}
		f()
		close(refused)
	}()
	if err := <-refused; err != nil {
		t.Skip("becoming another user:", err)
	}
}

func TestAnotherUserGetsNothing(t *testing.T) {
	name := rand.Text()
	_, stop := serve(t, name)
	defer stop()
	var c *net.UnixConn
	var err error
	asNobody(t, func() { c, err = net.DialUnix("unix", nil, address(name)) })
	testdev.OK(t, err)
	if n, rights, _, _, _ := c.ReadMsgUnix(make([]byte, 1), make([]byte, 100)); n > 0 || rights > 0 {
		t.Errorf("got %d B, and %d of rights", n, rights)
	}
	testdev.OK(t, c.Close())
}

func TestAnotherUsersServerIsNotBelieved(t *testing.T) {
	name := rand.Text()
	var l *net.UnixListener
	var err error
	asNobody(t, func() { l, err = net.ListenUnix("unix", address(name)) })
	testdev.OK(t, err)
	go func() {
		if c, err := l.AcceptUnix(); err == nil {
			_, _, _ = c.WriteMsgUnix([]byte{0}, unix.UnixRights(0), nil)
			_ = c.Close()
		}
	}()
	_, err = Ask(t.Context(), name, time.Minute)
	testdev.Is(t, "Ask", err, ErrNoAnswer)
	testdev.OK(t, l.Close())
}
