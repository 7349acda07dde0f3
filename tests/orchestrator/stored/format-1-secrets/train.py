import sys

print(sys.argv[1:])
print("loss=1")
