apiVersion: batch.example.com/v2
kind: CronJob
metadata:
  name: report
spec:
  schedule:
    minute: "*"
  concurrencyPolicy: Replace
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: report
              image: busybox:1.36
              args: [date]
